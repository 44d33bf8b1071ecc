"""The recording format, its writer and reader, and the exports."""
