"""The preprocessor: fetches media, cuts it into units and has the encoders encode the new ones."""
