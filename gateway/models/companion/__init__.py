"""The built-in companion, made of the cascade's stages."""
