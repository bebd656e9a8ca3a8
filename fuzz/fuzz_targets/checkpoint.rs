//! The table that indexes a SavedModel's variables.
#![no_main]

use prost::encoding::decode_varint;

const FOOTER_BYTES: usize = 48;
/// After each block: its compression, and its checksum.
const TRAILER_BYTES: usize = 5;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut index = bytes.to_vec();
    repair_checksums(&mut index);
    let others = ["saved_model.pb", "variables/variables.data-00000-of-00001"];
    quantize_fuzz::convert_folder("saved_model", ("variables/variables.index", &index), &others);
});

/// Lets changes reach the entries. A small table has one block of them, and then the two that its footer lists.
fn repair_checksums(table: &mut [u8]) -> Option<()> {
    let mut footer = &table.last_chunk::<FOOTER_BYTES>()?[..];
    let mut handle = || Some((decode_varint(&mut footer).ok()? as usize, decode_varint(&mut footer).ok()? as usize));
    let (meta, index) = (handle()?, handle()?);
    for (offset, size) in [(0, meta.0.checked_sub(TRAILER_BYTES)?), meta, index] {
        let block = table.get_mut(offset..)?.get_mut(..size.checked_add(TRAILER_BYTES)?)?;
        let (checked, stored) = block.split_last_chunk_mut()?;
        *stored = crc32c::crc32c(checked).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
    }
    Some(())
}
