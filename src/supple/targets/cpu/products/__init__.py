"""The schedules of matrix products and convolutions."""
