"""Meta's and torchtune's checkpoint formats, which only Mllama has."""
