"""Meta's and torchtune's formats, which hold Mllama alone."""
