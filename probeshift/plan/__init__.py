"""The pre-registration: schema, digest, diff and grid."""
