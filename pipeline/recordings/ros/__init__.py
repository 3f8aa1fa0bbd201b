"""Reading ROS 1 and ROS 2 bags: storage, topics, message decoding, pairing and depth registration."""
