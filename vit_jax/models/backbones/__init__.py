"""Model families built from the shared ViT, pyramid and ResNet."""
