//! What a scenario prints as it goes.

/// Reports what has just been shown.
pub fn shown(what: impl std::fmt::Display) {
    println!("   ok: {what}");
}
