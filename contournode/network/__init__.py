"""What the node and cohorts share to reach other systems: TLS, DIMSE and DICOMweb."""
