"""The recording format, its writer and reader, and export to video."""
