"""Block-wise training, for devices with limited memory."""
