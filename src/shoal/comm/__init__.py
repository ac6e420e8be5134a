"""How ranks find each other, agree on what to do next, and exchange tensors."""
