package definitions

import (
	"math"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"
)

// located is embedded by the structs whose line a later message needs.
type located struct{ line int }

func (l *located) locate(line int) { l.line = line }

// duration is a time.Duration in its canonical spelling.
type duration string

// positive reports whether the duration is set and above zero.
func (d duration) positive() bool { return d != "" && d != "0s" && d[0] != '-' }

// inlineToken is the type of a token field. It is refused, never stored.
type inlineToken struct{}

// decode stores n in target, which is known to the file's author as name.
func (f *file) decode(n *node, target reflect.Value, name string) {
	// Consul takes a list of one wherever it wants a single value.
	if n.shape == sequence && target.Kind() != reflect.Slice && len(n.items) == 1 {
		n = n.items[0]
	}
	if n.shape == null {
		return
	}
	if target.Kind() == reflect.Pointer {
		if n.shape == sequence && len(n.items) == 0 {
			return
		}
		target.Set(reflect.New(target.Type().Elem()))
		target = target.Elem()
	}
	is := func(want shape) bool {
		if n.shape != want {
			f.fail(n.line, "%s must be %s, not %s", name, want, n.shape)
		}
		return n.shape == want
	}
	switch target := target.Addr().Interface().(type) {
	case *inlineToken:
		if n.shape != text || n.literal != "" {
			f.fail(n.line, "an inline token cannot be rotated; remove this key, and regkeep registers the definition with its registration token")
		}
		return
	case *duration:
		d, err := time.ParseDuration(n.literal)
		*target = duration(d.String())
		if err != nil || n.shape != text {
			f.fail(n.line, `%s must be a duration with a unit, in quotes, such as "10s"`, name)
		}
		return
	case *opaque:
		if is(object) {
			*target, _ = n.plain().(map[string]any)
		}
		return
	}
	switch kind := target.Kind(); {
	case kind == reflect.String && is(text):
		target.SetString(n.literal)
	case kind == reflect.Bool && is(boolean):
		target.SetBool(n.literal == "true")
	case kind == reflect.Int && is(number):
		value, err := strconv.ParseFloat(n.literal, 64)
		if err != nil || value != math.Trunc(value) || math.Abs(value) > math.MaxInt32 {
			f.fail(n.line, "%s must be a whole number of at most %d", name, math.MaxInt32)
		}
		target.SetInt(int64(value))
	case kind == reflect.Slice && n.shape == object && target.Type().Elem().Kind() == reflect.Struct:
		f.decodeItems([]*node{n}, target, name) // one block of several
	case kind == reflect.Slice && is(sequence):
		f.decodeItems(n.items, target, name)
	case kind == reflect.Map && is(object):
		f.decodeMap(n, target, name)
	case kind == reflect.Struct && is(object):
		f.decodeStruct(n, target, name)
	}
}

func (f *file) decodeItems(items []*node, target reflect.Value, name string) {
	if target.Type().Elem().Kind() != reflect.Struct {
		name = "each item of " + name
	}
	for _, n := range items {
		if len(f.faults) == maxFaults {
			return
		}
		item := reflect.New(target.Type().Elem()).Elem()
		if n.shape == null && item.Kind() == reflect.Struct {
			f.fail(n.line, "%s must not hold null", name)
		}
		f.decode(n, item, name)
		target.Set(reflect.Append(target, item))
	}
}

// decodeMap keeps keys as they are written, and out of messages.
func (f *file) decodeMap(n *node, target reflect.Value, name string) {
	if target.IsNil() {
		target.Set(reflect.MakeMap(target.Type()))
	}
	for _, m := range n.members {
		key, value := reflect.ValueOf(m.key), reflect.New(target.Type().Elem()).Elem()
		if target.MapIndex(key).IsValid() {
			f.fail(m.line, "this key of %s is set twice; keep one", name)
		}
		f.decode(m.value, value, "a value in "+name)
		target.SetMapIndex(key, value)
	}
}

func (f *file) decodeStruct(n *node, target reflect.Value, name string) {
	if l, ok := target.Addr().Interface().(interface{ locate(int) }); ok {
		l.locate(n.line)
	}
	spelled := map[int]string{}
	for _, m := range n.members {
		if len(f.faults) == maxFaults {
			return
		}
		index := fieldFor(target.Type(), m.key)
		if index < 0 {
			f.unknown(m, target.Type(), name)
			continue
		}
		field := target.Field(index)
		adds := field.Kind() == reflect.Slice || field.Kind() == reflect.Map && field.Type() != reflect.TypeFor[opaque]()
		if earlier, set := spelled[index]; set && (earlier != m.key || !adds) {
			f.fail(m.line, "%s is set twice; keep one", quote(m.key))
			continue
		}
		spelled[index] = m.key
		f.decode(m.value, field, quote(m.key))
	}
}

// fieldFor returns the index of the field that a key names, or -1. Ignoring case
// and underscores covers every spelling that some version of Consul takes.
func fieldFor(t reflect.Type, key string) int {
	key = strings.ToLower(strings.ReplaceAll(key, "_", ""))
	for i := range t.NumField() {
		field := t.Field(i)
		if !field.IsExported() || key == "" {
			continue
		}
		if strings.EqualFold(field.Name, key) || slices.Contains(strings.Split(field.Tag.Get("alias"), ","), key) {
			return i
		}
	}
	return -1
}

func (f *file) unknown(m member, in reflect.Type, name string) {
	switch key := quote(m.key); {
	case in == reflect.TypeFor[document]() && fieldFor(reflect.TypeFor[service](), m.key) >= 0 && m.value.shape != object:
		f.fail(m.line, "%s stands outside a definition; put it in a service or check block", key)
	case in == reflect.TypeFor[document]():
		f.fail(m.line, "%s is not service, services, check or checks; Consul's other settings stay in its own config directory", key)
	case in == reflect.TypeFor[check]() && strings.EqualFold(m.key, "script"):
		f.fail(m.line, `Consul no longer takes %s; write the command as args = ["...", "..."]`, key)
	case m.value.shape == object && (in == reflect.TypeFor[service]() || in == reflect.TypeFor[check]()):
		f.fail(m.line, `unknown key %s in %s; correct it, or if it is the block's label, write it inside as name = "..."`, key, name)
	default:
		f.fail(m.line, "unknown key %s in %s; correct or remove it", key, name)
	}
}
