"""Chooses attention's route, from the winners that `python -m torch_metaltile tune` stored."""
