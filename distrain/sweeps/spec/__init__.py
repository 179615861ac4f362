"""Read and check a sweep file."""
