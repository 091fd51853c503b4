"""The models behind one gateway, and the choice among them."""
