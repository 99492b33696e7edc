"""Factorisations, their derivatives and their CPU lowerings. No model logic."""
