"""The generator form, which applies the generator to a basis at scattered states and simulates no transition."""
