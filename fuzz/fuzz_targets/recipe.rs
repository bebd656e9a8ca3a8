//! Recipes, and the conversions that they ask for.
#![no_main]

use quantize_fuzz::{classifying, judge, options, seed, written};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut options = options();
    options.recipe = Some(written("recipe.json", bytes));
    judge(classifying(seed("samples.npy"), options).convert());
});
