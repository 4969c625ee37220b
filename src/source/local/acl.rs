//! Whether a file has an access control list that could shut out a user whom its mode lets in.

use std::fs::File;

use rustix::buffer::spare_capacity;
use rustix::fs::getxattr;
use rustix::io::Errno;

use crate::sys::by_descriptor;

const NFS4_ACL: &str = "system.nfs4_acl";
const ALLOW: u32 = 0;
/// What an NFSv4 ACL that only repeats the mode speaks of.
const MODE_CLASSES: [&[u8]; 3] = [b"OWNER@", b"GROUP@", b"EVERYONE@"];
/// The rights to read or list, and to run or search.
const READ_AND_EXECUTE: u32 = 0x1 | 0x20;
const READ: u32 = 0x1;

/// In doubt, it has one.
pub fn has_acl(file: &File) -> bool {
    let path = by_descriptor(file);
    let length_of = |name| match getxattr(&path, name, &mut [0u8; 0]) {
        Err(Errno::NODATA | Errno::OPNOTSUPP) => None,
        length => Some(length.unwrap_or(0)),
    };
    // Every file on NFSv4 has an ACL, so its content decides.
    let shuts_out = |length: usize| {
        let mut list = Vec::with_capacity(length.max(1));
        getxattr(&path, NFS4_ACL, spare_capacity(&mut list)).is_err() || lets_all_read(&list) != Some(true)
    };
    length_of("system.posix_acl_access").is_some() || length_of(NFS4_ACL).is_some_and(shuts_out)
}

/// Whether an NFSv4 ACL (RFC 7530, section 6.2.1) denies reading to nobody, and searching to no named user or group.
/// It is `None` if the list is malformed.
fn lets_all_read(mut list: &[u8]) -> Option<bool> {
    let word = |list: &mut &[u8]| Some(u32::from_be_bytes(list.split_off(..4)?.try_into().ok()?));
    for _ in 0..word(&mut list)? {
        let [kind, _flags, rights, length] = [word(&mut list)?, word(&mut list)?, word(&mut list)?, word(&mut list)?];
        let who = &list.split_off(..(length as usize).next_multiple_of(4))?[..length as usize];
        // The mode's own execute bits are checked where they matter, and are often denied for a plain file.
        let needed = if MODE_CLASSES.contains(&who) { READ } else { READ_AND_EXECUTE };
        if kind != ALLOW && rights & needed != 0 {
            return Some(false);
        }
    }
    Some(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    const DENY: u32 = 1;

    fn encode(entries: &[(u32, u32, &str)]) -> Vec<u8> {
        let mut list = (entries.len() as u32).to_be_bytes().to_vec();
        for (kind, rights, who) in entries {
            list.extend([*kind, 0, *rights, who.len() as u32].map(u32::to_be_bytes).as_flattened());
            list.extend(who.as_bytes());
            list.resize(list.len().next_multiple_of(4), 0);
        }
        list
    }

    #[test]
    fn an_nfs4_acl_counts_only_if_it_shuts_someone_out() {
        let mode =
            [(DENY, 0x20, "OWNER@"), (ALLOW, 0x3, "OWNER@"), (ALLOW, READ, "GROUP@"), (ALLOW, READ, "EVERYONE@")];
        let with = |entry| lets_all_read(&encode(&[&[entry], &mode[..]].concat()));
        assert_eq!(with((ALLOW, 0x23, "bob@example.org")), Some(true));
        assert_eq!(with((DENY, 0x2, "bob@example.org")), Some(true));
        assert_eq!(with((DENY, READ, "bob@example.org")), Some(false));
        assert_eq!(with((DENY, 0x20, "1001")), Some(false));
        assert_eq!(with((DENY, READ, "GROUP@")), Some(false));
        let whole = encode(&mode);
        assert!((0..whole.len()).all(|length| lets_all_read(&whole[..length]).is_none()));
    }
}
