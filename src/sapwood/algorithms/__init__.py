"""What a method is made of, and the pieces that many methods use."""
