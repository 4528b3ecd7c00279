"""Instruction data: records of many shapes become packed rows whose replies are trained."""
