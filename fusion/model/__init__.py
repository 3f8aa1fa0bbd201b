"""The fusion network: reliability gate, V1, V2, V3 with memory, adaptive bins and upsampling."""
