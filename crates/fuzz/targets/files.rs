#![cfg_attr(fuzzing, no_main)]

gpuwright_fuzz::target!(files);
