"""`--verify`: one layout compared with plain torch."""
