"""What a run keeps in its output folder: checkpoints and the model card. No TensorFlow here."""
