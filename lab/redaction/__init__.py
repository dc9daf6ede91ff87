"""What is a secret. It lies under everything, since any message may quote one."""
