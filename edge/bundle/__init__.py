"""The encrypted, signed container of a recording. docs/format.md defines its bytes."""
