//! Saved statistics: read, merged, and converted from.
#![no_main]

use quantize::{Job, Statistics};
use quantize_fuzz::{classifier, judge, options, seed};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    judge(Statistics::from_bytes(bytes).and_then(|mut statistics| {
        judge(Job::new(classifier()).options(options()).statistics(statistics.clone()).convert());
        statistics.merge(&Statistics::open(seed("shard-1.json")).unwrap())
    }));
});
