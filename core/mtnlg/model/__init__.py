"""The one model definition: its layers, its operations, and the recording that back ends compile."""
