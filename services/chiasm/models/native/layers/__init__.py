"""The torch layers that towers are made of. All work on packed patches: [patches, width]."""
