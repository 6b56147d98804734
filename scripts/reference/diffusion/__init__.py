"""Image generation by diffusers and compel, driven as the stock worker drives them."""
