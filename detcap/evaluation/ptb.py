from .java import tokenize_ptb as tokenize_ptb
