"""The only code that touches jaxprs, primitives or the extension interfaces of JAX."""
