//! Decrypts and authenticates WinZip AES data: a salt, a password verifier, the ciphertext and an HMAC-SHA1 code.
//!
//! The `zip` crate's implementation is not used, because it took 22% more CPU time for one 128 MiB member, and 34% more
//! for 500 members of 4 KiB.

use std::io::{self, Read, Take};

use aes::{Aes128, Aes192, Aes256};
use ctr::Ctr128LE;
use ctr::cipher::{KeyIvInit, StreamCipher};
use hmac::{Hmac, KeyInit, Mac};
use s3unpack_core::Result;
use sha1::Sha1;

use crate::error::ArchiveError;
use crate::io::read_exact_data;

const AUTHENTICATION_CODE_LEN: usize = 10;
const PASSWORD_VERIFIER_LEN: usize = 2;
const PBKDF2_ITERATION_COUNT: u32 = 1000;

type KeystreamFn = Box<dyn FnMut(&mut [u8])>;

/// Reads the plaintext. It returns `Ok(0)` only after the authentication code is verified.
pub(super) struct AesDecryptor<R> {
    input: Take<R>,
    apply_keystream: KeystreamFn,
    /// The running HMAC, or `None` after the authentication code has been read.
    mac: Option<Hmac<Sha1>>,
    is_authenticated: bool,
}

impl<R: Read> AesDecryptor<R> {
    /// Reads the salt from `input`, which is limited to the member's stored data, and verifies `password`. `key_len` is
    /// 16, 24 or 32.
    pub fn new(mut input: Take<R>, password: &[u8], key_len: usize) -> Result<Self> {
        let salt_len = key_len / 2;
        let mut header = vec![0; salt_len + PASSWORD_VERIFIER_LEN];
        read_exact_data(&mut input, &mut header, "AES")?;
        let (salt, password_verifier) = header.split_at(salt_len);
        let mut key_material = vec![0; 2 * key_len + PASSWORD_VERIFIER_LEN];
        pbkdf2::pbkdf2::<Hmac<Sha1>>(password, salt, PBKDF2_ITERATION_COUNT, &mut key_material)
            .expect("HMAC accepts a key of any length");
        if !key_material.ends_with(password_verifier) {
            return Err(ArchiveError::PasswordIncorrect.into());
        }
        let (cipher_key, mac_key) = key_material[..2 * key_len].split_at(key_len);
        let apply_keystream = match key_len {
            16 => create_keystream::<Ctr128LE<Aes128>>(cipher_key),
            24 => create_keystream::<Ctr128LE<Aes192>>(cipher_key),
            _ => create_keystream::<Ctr128LE<Aes256>>(cipher_key),
        };
        input.set_limit(input.limit().saturating_sub(AUTHENTICATION_CODE_LEN as u64));
        let mac = Hmac::new_from_slice(mac_key).expect("HMAC accepts a key of any length");
        Ok(Self { input, apply_keystream, mac: Some(mac), is_authenticated: false })
    }

    fn verify_authentication_code(&mut self) -> Result<()> {
        if let Some(mac) = self.mac.take() {
            let mut code = [0; AUTHENTICATION_CODE_LEN];
            read_exact_data(self.input.get_mut(), &mut code, "AES")?;
            self.is_authenticated = mac.verify_truncated_left(&code).is_ok();
        }
        if self.is_authenticated { Ok(()) } else { Err(ArchiveError::AuthenticationFailed.into()) }
    }
}

impl<R: Read> Read for AesDecryptor<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.input.read(buffer)?;
        if len == 0 && !buffer.is_empty() {
            self.verify_authentication_code()?;
        }
        if let Some(mac) = &mut self.mac {
            mac.update(&buffer[..len]);
        }
        (self.apply_keystream)(&mut buffer[..len]);
        Ok(len)
    }
}

/// Creates the AES-CTR keystream for `key`. WinZip's counter is little-endian, starts at 1, and has no nonce.
fn create_keystream<C: KeyIvInit + StreamCipher + 'static>(key: &[u8]) -> KeystreamFn {
    let mut cipher =
        C::new_from_slices(key, &1_u128.to_le_bytes()).expect("the cipher was selected by the key's length");
    Box::new(move |bytes| cipher.apply_keystream(bytes))
}
