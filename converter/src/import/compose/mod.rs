//! Source ops that several formats share, spelled out once in our own ops.
