//! What a GPU did and when, through CUPTI, and ranges for Nsight.
