//! Reading and writing files from device memory, through cuFile.
