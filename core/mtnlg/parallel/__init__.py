"""How ranks divide a model: layouts, the sharding table and process groups."""
