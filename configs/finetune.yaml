# The defaults of tiletune/config.py, unchanged. Every other config builds on this one.
defaults:
  - schema
  - _self_
