"""The families of models: how each is trained, scored and saved."""
