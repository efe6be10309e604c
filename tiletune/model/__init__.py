"""The Mllama model. It knows nothing of meshes."""
