package cluster

import "os"

// Snapshot copies Vault's storage, and returns a function that puts Vault back to that moment.
// Vault is stopped for both.
func (v *DurableVault) Snapshot() (restore func()) {
	v.t.Helper()
	data, saved := v.c.Path("vault-data"), v.c.Path(v.c.unique("vault-snapshot"))
	replace := func(to, from string) {
		v.process.Kill()
		v.c.must(os.RemoveAll(to))
		v.c.must(os.CopyFS(to, os.DirFS(from)))
		v.spawn("")
		v.Unseal()
	}
	replace(saved, data)
	return func() { replace(data, saved) }
}
