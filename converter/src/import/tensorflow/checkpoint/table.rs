//! Reads the sorted table, in LevelDB's format, that indexes a checkpoint.

use std::collections::HashMap;

use bytes::Bytes;
use prost::encoding::decode_varint;

const MAGIC: [u8; 8] = [0x57, 0xfb, 0x80, 0x8b, 0x24, 0x75, 0x47, 0xdb];
const FOOTER_BYTES: usize = 48;
/// Keys are stored as changes to the key before, so a small table could spell out a huge one.
const MAX_KEY_BYTES: usize = 256 << 20;
const TOO_MANY_KEYS: &str = "its names fill 256 MiB, which is the limit";

const MALFORMED: &str = "its table is malformed";

/// What is wrong with the file.
type Parsed<T> = Result<T, &'static str>;

pub(super) fn read(file: &Bytes) -> Parsed<HashMap<Vec<u8>, Bytes>> {
    let footer = file.last_chunk::<FOOTER_BYTES>().filter(|footer| footer.ends_with(&MAGIC));
    let mut handles = &footer.ok_or("it is truncated, or no checkpoint index")?[..];
    let mut reader = Reader { file, spare_block_bytes: file.len(), spare_key_bytes: MAX_KEY_BYTES };
    reader.block(&mut handles)?;
    let mut table = HashMap::new();
    for (_, handle) in reader.block(&mut handles)? {
        table.extend(reader.block(&mut &handle[..])?);
    }
    Ok(table)
}

/// The checksum as it is stored.
pub(super) fn masked_crc(bytes: &[u8]) -> u32 {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8)
}

struct Reader<'f> {
    file: &'f Bytes,
    /// Blocks never overlap, so together they fit in the file.
    spare_block_bytes: usize,
    spare_key_bytes: usize,
}

impl Reader<'_> {
    /// The entries of the block whose offset and size come next in `handle`.
    fn block(&mut self, handle: &mut &[u8]) -> Parsed<Vec<(Vec<u8>, Bytes)>> {
        let (offset, size) = (number(handle)?, number(handle)?);
        self.spare_block_bytes = self.spare_block_bytes.checked_sub(size).ok_or(MALFORMED)?;
        let stored = self.file.get(offset..).and_then(|rest| rest.get(..size + 5));
        let (checked, crc) = stored.and_then(<[u8]>::split_last_chunk).ok_or(MALFORMED)?;
        if masked_crc(checked) != u32::from_le_bytes(*crc) {
            return Err("it has a bad checksum");
        }
        match checked.split_last() {
            Some((0, block)) => match self.entries(block) {
                None if self.spare_key_bytes == 0 => Err(TOO_MANY_KEYS),
                entries => entries.ok_or(MALFORMED),
            },
            _ => Err("it is compressed, which TensorFlow's own checkpoints never are"),
        }
    }

    fn entries(&mut self, block: &[u8]) -> Option<Vec<(Vec<u8>, Bytes)>> {
        let (rest, restarts) = block.split_last_chunk()?;
        let mut rest = &rest[..rest.len().checked_sub((u32::from_le_bytes(*restarts) as usize).checked_mul(4)?)?];
        let mut entries: Vec<(Vec<u8>, Bytes)> = Vec::new();
        while !rest.is_empty() {
            let (shared, fresh, size) = (number(&mut rest).ok()?, number(&mut rest).ok()?, number(&mut rest).ok()?);
            let previous = entries.last().map_or(&[][..], |(key, _)| key);
            let key = [previous.get(..shared)?, rest.split_off(..fresh)?].concat();
            self.spare_key_bytes = self.spare_key_bytes.saturating_sub(key.len());
            if self.spare_key_bytes == 0 {
                return None;
            }
            entries.push((key, self.file.slice_ref(rest.split_off(..size)?)));
        }
        Some(entries)
    }
}

fn number(bytes: &mut &[u8]) -> Parsed<usize> {
    decode_varint(bytes).ok().and_then(|number| number.try_into().ok()).ok_or(MALFORMED)
}
