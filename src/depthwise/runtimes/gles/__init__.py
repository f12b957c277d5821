"""The OpenGL ES back end."""
