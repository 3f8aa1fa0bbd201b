"""Third-party networks that load their authors' checkpoints: HED, SDPS-Net, HorizonNet and TIPSv2."""
