"""The decoding loop and its types. Imports only torch and the standard library."""
