//! The smallest shared library that the dynamic loader and `ldconfig` accept. It has a SONAME and no code.

const HEADER_SIZE: u16 = 64;
const SEGMENT_SIZE: u16 = 56;
const SECTION_SIZE: u16 = 64;
const SYMBOL_SIZE: u64 = 24;
const DYNAMIC_ENTRY_SIZE: u64 = 16;
const SEGMENTS: u16 = 3;
const SECTIONS: u16 = 3;

// The tables follow the headers in this order. A table's address equals its offset in the file.
const SYMBOLS: u64 = (HEADER_SIZE + SEGMENTS * SEGMENT_SIZE + SECTIONS * SECTION_SIZE) as u64;
const HASH: u64 = SYMBOLS + SYMBOL_SIZE;
const DYNAMIC: u64 = HASH + 16;
const DYNAMIC_SIZE: u64 = 7 * DYNAMIC_ENTRY_SIZE;
const STRINGS: u64 = DYNAMIC + DYNAMIC_SIZE;

const ET_DYN: u16 = 3;
const MACHINE: u16 = if cfg!(target_arch = "aarch64") { 183 } else { 62 };
const PT_LOAD: u32 = 1;
const PT_DYNAMIC: u32 = 2;
const PT_GNU_STACK: u32 = 0x6474_e551;
const READ_WRITE: u32 = 6;
const SHT_STRTAB: u32 = 3;
const SHT_DYNAMIC: u32 = 6;
const DT_NULL: u64 = 0;
const DT_HASH: u64 = 4;
const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
const DT_STRSZ: u64 = 10;
const DT_SYMENT: u64 = 11;
const DT_SONAME: u64 = 14;
/// The index of the string table among the sections.
const STRING_SECTION: u16 = 1;

#[derive(Default)]
struct Bytes(Vec<u8>);

impl Bytes {
    fn u16s(&mut self, values: &[u16]) {
        self.0.extend(values.iter().flat_map(|value| value.to_le_bytes()));
    }

    fn u32s(&mut self, values: &[u32]) {
        self.0.extend(values.iter().flat_map(|value| value.to_le_bytes()));
    }

    fn u64s(&mut self, values: &[u64]) {
        self.0.extend(values.iter().flat_map(|value| value.to_le_bytes()));
    }

    fn segment(&mut self, kind: u32, offset: u64, size: u64, alignment: u64) {
        self.u32s(&[kind, READ_WRITE]);
        self.u64s(&[offset, offset, offset, size, size, alignment]);
    }

    fn section(&mut self, kind: u32, offset: u64, size: u64, linked_section: u16, entry_size: u64) {
        self.u32s(&[0, kind]);
        self.u64s(&[0, offset, offset, size]);
        self.u32s(&[linked_section.into(), 0]);
        self.u64s(&[1, entry_size]);
    }
}

pub(super) fn empty_library(soname: &str) -> Vec<u8> {
    let strings = format!("\0{soname}\0");
    let strings_size = strings.len() as u64;
    let mut file = Bytes::default();

    // 64 bits, little-endian, version 1.
    file.0.extend(b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0");
    file.u16s(&[ET_DYN, MACHINE]);
    file.u32s(&[1]);
    file.u64s(&[0, HEADER_SIZE.into(), (HEADER_SIZE + SEGMENTS * SEGMENT_SIZE).into()]);
    file.u32s(&[0]);
    file.u16s(&[HEADER_SIZE, SEGMENT_SIZE, SEGMENTS, SECTION_SIZE, SECTIONS, STRING_SECTION]);

    file.segment(PT_LOAD, 0, STRINGS + strings_size, 0x1_0000);
    file.segment(PT_DYNAMIC, DYNAMIC, DYNAMIC_SIZE, 8);
    file.segment(PT_GNU_STACK, 0, 0, 16);

    file.0.extend([0; SECTION_SIZE as usize]);
    file.section(SHT_STRTAB, STRINGS, strings_size, 0, 0);
    file.section(SHT_DYNAMIC, DYNAMIC, DYNAMIC_SIZE, STRING_SECTION, DYNAMIC_ENTRY_SIZE);

    // The null symbol, and a hash table of one empty bucket.
    file.u64s(&[0, 0, 0]);
    file.u32s(&[1, 1, 0, 0]);

    file.u64s(&[DT_SONAME, 1]);
    file.u64s(&[DT_HASH, HASH]);
    file.u64s(&[DT_STRTAB, STRINGS]);
    file.u64s(&[DT_STRSZ, strings_size]);
    file.u64s(&[DT_SYMTAB, SYMBOLS]);
    file.u64s(&[DT_SYMENT, SYMBOL_SIZE]);
    file.u64s(&[DT_NULL, 0]);

    file.0.extend(strings.as_bytes());
    file.0
}
