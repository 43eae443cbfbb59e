"""`lilicorr bench` measures several SGLang servers side by side on the user's prompts.

A *system* is one way of decoding (systems.py), and a *workload* is a set of prompts under one load
and temperature (workloads.py). A *turn* is one timed batch of a workload's prompts on one system
(load.py). The driver in measure.py gives every system its turns, and speculative.py and
diffusion.py add what is particular to each kind of model.
"""
