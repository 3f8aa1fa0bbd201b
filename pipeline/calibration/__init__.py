"""Camera calibration: the camera model, undistortion, and readers of calibration files."""
