//! Tunes glibc's allocator so that large zeroed buffers are cheap, and freed memory is given back.

/// Makes every allocation of `size` bytes or more a fresh mapping, whose pages cost nothing until they are used.
///
/// glibc starts out that way, but once such a block is freed it serves the next from the heap, where `calloc` has to
/// clear every byte. This holds for the whole process, so it yields to a choice made in the environment. Smaller blocks
/// come from the heap, as they would have after that first free.
#[cfg(target_env = "gnu")]
pub fn always_map(size: libc::c_int) {
    let is_tuned = std::env::var("GLIBC_TUNABLES").is_ok_and(|tunables| tunables.contains("_threshold="))
        || ["MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"].iter().any(|name| std::env::var_os(name).is_some());
    if is_tuned {
        return;
    }
    // SAFETY: `mallopt` takes two integers, and sets the parameter under the allocator's own lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, size);
        // Keeps some free heap for small blocks, but never enough for a large one.
        libc::mallopt(libc::M_TRIM_THRESHOLD, size / 2);
    }
}

/// musl does so by itself.
#[cfg(not(target_env = "gnu"))]
pub fn always_map(_size: libc::c_int) {}

/// Gives free memory back to the kernel. glibc has an arena for each thread, and one does not reuse what another freed.
pub fn trim() {
    // SAFETY: `malloc_trim` takes an integer, and works under the allocator's own locks.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}
