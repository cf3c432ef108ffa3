"""How the live version stands against the base model, where no holdback measures that."""
