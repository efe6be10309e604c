"""What training minimizes: the SFT and DPO losses."""
