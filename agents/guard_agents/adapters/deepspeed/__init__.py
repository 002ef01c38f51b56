"""DeepSpeed's ZeRO, stages 0 to 3. DeepSpeed is never imported here."""
